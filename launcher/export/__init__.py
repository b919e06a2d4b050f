"""`export`: one merged model, as safetensors or GGUF, checked against the tuned one."""
