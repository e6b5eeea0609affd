"""The edits of trees: what `ptreecli.edits`, recipes and the flags of `convert` are made of."""
