"""Getting and reaching machines. Knows no models."""
