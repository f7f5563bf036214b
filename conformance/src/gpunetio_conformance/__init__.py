"""The shared suite: every guarantee and every verb, written once against the public interface."""
