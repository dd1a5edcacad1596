"""What stands behind `jaccum.nnx`. Only this package and that module need Flax."""
