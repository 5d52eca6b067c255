"""A conversation through the model's template, and the spans of it that carry loss.

Templates rewrite earlier turns, so a prefix of a chat says nothing of the whole. Each chat is
rendered whole twice instead: as it is, and with a mark around each piece of its content.

turns     the shapes that chats come in, as one; `tool_parts` reads Anthropic's
marks     where each piece of content lies in the rendering, and which are lost
template  rendering, in the forms of input that this template takes
grammar   how this template opens and ends a reply, learned from a few short chats
masks     the spans, and the check that nothing else lies in them
"""
