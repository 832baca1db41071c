"""The wire contract as pydantic models. No logic lives here."""
