"""What a checkpoint holds, and a reader and a writer for each format."""
