"""Identity and equivalence tests of two imputers."""
