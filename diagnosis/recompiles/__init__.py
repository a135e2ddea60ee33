"""A line of the program that is compiled again and again."""
