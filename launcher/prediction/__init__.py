"""`predict`: an answer for each row of a file, handed back in that file's form."""
