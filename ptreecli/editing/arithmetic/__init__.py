"""Edits that compute with weights: merging methods, LoRA and dequantising."""
