"""Storage of imputations in .pbi files, and loading of files from earlier versions."""
