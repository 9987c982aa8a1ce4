"""The `divas` command: loading, preprocessing and fitting the blocks of a study."""
