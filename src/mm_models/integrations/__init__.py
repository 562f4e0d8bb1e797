"""Every patch and private name of another library, and every difference between its releases."""
