"""What the weights of a model folder mean: its config, its adapters and its ties."""
