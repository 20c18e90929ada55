from .terms import html_table as html_table
