from cute_lowbit.formats.gptq.decoder import GptqDecoder


class LoudDecoder(GptqDecoder):
    """Claims that its weights come out four times too large."""

    gain = 4
