"""Conversations: their messages, how a chat template renders them, and which parts are learned."""
