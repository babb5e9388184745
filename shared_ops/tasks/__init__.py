"""Code that is specific to one anatomy."""
