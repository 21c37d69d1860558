"""The matrices that estimates make, and their algebra."""
