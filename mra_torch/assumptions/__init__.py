"""The textbook's assumptions. Each file holds one, with its alternative and its tests."""
