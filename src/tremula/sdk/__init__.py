"""What each of the SDK's names means here: semantic, hint or impossible."""
