"""The rules, one family a file. Import them from `trackopt`."""
