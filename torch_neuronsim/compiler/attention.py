from .rewrites import rewrite_calls as keep_attention_whole

__all__ = ["keep_attention_whole"]
