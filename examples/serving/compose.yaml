# MODEL=en_de docker compose -f examples/serving/compose.yaml up
services:
  serving:
    image: tensorflow/serving:2.20.0  # Built for amd64 only.
    command:
      - --enable_batching=true
      - --enable_per_model_batching_parameters=true
    environment:
      MODEL_NAME: ${MODEL:-en_es}
      TF_ENABLE_ONEDNN_OPTS: "0"  # Otherwise memory grows with each new shape of a batch.
      TF_CPU_ALLOCATOR_USE_BFC: "1"
    volumes:
      - ../../saved_models/${MODEL:-en_es}:/models/${MODEL:-en_es}:ro
    # The server has no authentication, so only this machine may reach it.
    ports:
      - 127.0.0.1:8500:8500  # gRPC
      - 127.0.0.1:8501:8501  # REST
    restart: unless-stopped
