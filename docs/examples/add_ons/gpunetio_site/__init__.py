"""A site's own add-ons: one for each hook."""
