"""Model folders, as transformers, PEFT, diffusers and sentence-transformers lay them out."""
