"""Defaults that the plugin shares with the packages that it loads only on use."""

# About fifteen campaigns that spent their whole default budget, or thousands of usual ones.
CACHE_MEGABYTES = 1000
