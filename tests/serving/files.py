"""Reads and rewrites the files of an export."""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.wrappers_pb2 import DESCRIPTOR as WRAPPERS

# `tensorflow-serving-api` leaves out `BatchingParameters`, so its fields are declared here, with
# the names and types by which the server's `bundle_factory_util` reads them.
WRAPPED = {
    "max_batch_size": "Int64Value",
    "batch_timeout_micros": "Int64Value",
    "max_enqueued_batches": "Int64Value",
    "enable_large_batch_splitting": "BoolValue",
    "max_execution_batch_size": "Int64Value",
}


def batching_of(version):
    file = descriptor_pb2.FileDescriptorProto(name="batching.proto", dependency=[WRAPPERS.name])
    fields = file.message_type.add(name="BatchingParameters").field
    fields.add(name="pad_variable_length_inputs", number=1, type="TYPE_BOOL")
    for number, (name, kind) in enumerate(WRAPPED.items(), 2):
        fields.add(name=name, number=number, type_name=f".google.protobuf.{kind}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(WRAPPERS.serialized_pb)
    pool.Add(file)
    parameters = message_factory.GetMessageClass(pool.FindMessageTypeByName("BatchingParameters"))
    return text_format.Parse((version / "batching_params.pbtxt").read_text(), parameters())


def replace_graph(folder, function):
    """Keeps the card, the warm-up and the batching, around another `serving_default`."""
    import tensorflow as tf

    from keras_transformer.serving.warm_up import read_warm_up, write_warm_up

    serve = tf.function(function, [tf.TensorSpec([None], tf.string)], autograph=False)
    tf.saved_model.save(tf.Module(), str(folder), serve)
    write_warm_up(folder, read_warm_up(folder)[:1])
