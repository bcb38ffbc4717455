"""These build and install what is shipped."""
