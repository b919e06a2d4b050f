"""How ranks share a model: their process group, their collectives, and sharded weights."""
