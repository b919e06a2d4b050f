"""The tools that ftlaunch is measured beside: their environments, and one job in each one's own words."""
