from keras_transformer.cli.main import main

raise SystemExit(main())
