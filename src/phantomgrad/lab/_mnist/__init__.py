"""The published experiment: Life inside a CNN that learns MNIST."""
