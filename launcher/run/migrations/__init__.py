"""All that ftlaunch knows of the formats of earlier releases. A run is upgraded in memory as it is opened."""
