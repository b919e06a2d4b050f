"""`ftlaunch serve`: a run's model behind OpenAI's API."""
