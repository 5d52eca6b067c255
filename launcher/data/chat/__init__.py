"""Writes a conversation with the model's template, and finds the spans of it that carry loss.

Templates rewrite earlier turns, so a prefix of a chat says nothing of the whole. Each chat is
rendered whole twice instead: as it is, and with a mark around each piece of its content.

turns     reads the forms that chats come in as one
template  renders a chat, and finds where each piece of content lies and which are lost
grammar   learns from a few short chats how this template opens and ends a reply
masks     finds the spans, and checks that nothing else lies in them
"""
