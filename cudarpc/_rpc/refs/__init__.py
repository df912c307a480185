"""Remote references: their counting, their values, and the calls that go to them."""
