"""Finds, loads and calls the SDK's libraries. Nothing links against them."""
