"""zarr arrays, which the native format and Orbax both build on, and foreign zarr groups."""
