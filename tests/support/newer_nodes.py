"""The signatures, and no more, of the nodes that our workflows use and ComfyUI 0.30 lacks, so that it can open and
validate them. A ComfyUI that has the real nodes keeps its own."""

from comfy_api.latest import ComfyExtension, io


class _SignatureOnly(io.ComfyNode):
    @classmethod
    def execute(cls, **_inputs):
        raise NotImplementedError(f"{cls.__name__} needs a newer ComfyUI")


class TextEncodeQwenImage21(_SignatureOnly):
    @classmethod
    def define_schema(cls):
        references = io.Autogrow.TemplateNames(io.Image.Input("image"), [f"image_{n + 1}" for n in range(16)], min=0)
        inputs = [
            io.Clip.Input("clip"),
            *(io.String.Input(name, multiline=True) for name in ("prompt", "negative_prompt")),
            io.Vae.Input("vae", optional=True),
            io.Int.Input("resolution", min=0, max=4096),
            io.Autogrow.Input("images", references),
        ]
        conditionings = [io.Conditioning.Output(display_name=name) for name in ("positive", "negative")]
        return io.Schema(cls.__name__, inputs=inputs, outputs=[*conditionings, io.Latent.Output(display_name="latent")])


class QwenImage21Cache(_SignatureOnly):
    @classmethod
    def define_schema(cls):
        choices = {"device": ["auto", "gpu", "cpu", "off"], "dtype": ["default", "int8", "int4"]}
        inputs = [io.Model.Input("model"), *(io.Combo.Input(name, options) for name, options in choices.items())]
        return io.Schema(cls.__name__, inputs=inputs, outputs=[io.Model.Output()])


class NewerNodes(ComfyExtension):
    async def get_node_list(self):
        return [TextEncodeQwenImage21, QwenImage21Cache]


async def comfy_entrypoint():
    return NewerNodes()
