"""What turns a collected batch into the rows that a buffer stores."""
