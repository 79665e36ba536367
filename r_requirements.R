# Install the R packages that pybridge_impute needs into your own R:
#
#   Rscript r_requirements.R [PACKAGE...]
#
# This runs the script that is distributed inside the Python package.

file_argument <- grep("^--file=", commandArgs(), value = TRUE)
# Rscript encodes a space in the path as "~+~".
script_path <- gsub("~+~", " ", sub("^--file=", "", file_argument), fixed = TRUE)
root <- if (length(script_path)) dirname(script_path[1]) else "."
source(file.path(root, "pybridge_impute", "r", "scripts", "r_requirements.R"))
