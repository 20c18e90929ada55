"""Reading tables, arrays and predictions from files."""
