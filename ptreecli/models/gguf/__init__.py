"""Between a transformers model and the tensors and keys that llama.cpp runs."""
