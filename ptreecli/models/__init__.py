"""What a model's weights mean: architecture, config, vocabulary, adapters and quantisation."""
