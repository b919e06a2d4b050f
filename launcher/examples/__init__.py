"""The code and the data of the packaged examples, written as a user would write them."""
