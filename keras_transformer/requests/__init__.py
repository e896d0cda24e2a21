"""The one way from an input to a reply: limits, pieces and statuses."""
