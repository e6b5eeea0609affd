"""Bytes in a folder, a bucket or an OCDBT database, and their atomic publication."""
