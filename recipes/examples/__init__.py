"""Files for `truestep copy` to write."""
