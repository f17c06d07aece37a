NODE_CLASS_MAPPINGS = {}


def node(returns, **inputs):
    def register(function):
        NODE_CLASS_MAPPINGS[function.__name__] = type(
            function.__name__,
            (),
            {
                "INPUT_TYPES": classmethod(lambda cls: {"required": {name: (kind,) for name, kind in inputs.items()}}),
                "RETURN_TYPES": (returns,),
                "OUTPUT_NODE": returns == "STRING",
                "FUNCTION": "run",
                "run": lambda self, **values: (function(**values),),
            },
        )

    return register
