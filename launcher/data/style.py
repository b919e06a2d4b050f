"""What differs between sources in how their rows become tokens."""

from dataclasses import dataclass, replace

from ftlaunch.config.schema import Config
from ftlaunch.data.chat.formats import FORMATS
from ftlaunch.data.readers.sources import training_settings
from ftlaunch.data.scan import File
from ftlaunch.findings import refuse


@dataclass(frozen=True, kw_only=True)
class Style:
    train_on: str
    template: str | None = None
    """In place of the tokenizer's."""
    tokenize: str | None = None
    long_rows: str | None = None


def style_of_prompts(config: Config) -> Style:
    """Returns the style in which a trained model is prompted: that of the source whose template it was saved with."""
    sources = training_settings(config)
    main = next((source for source in sources if not source.own_template), sources[0])
    return Style(train_on=config.data.train_on, tokenize=main.tokenize)


def styles_of(config: Config, files: list[File]) -> tuple[list[Style], str | None]:
    """Returns each file's style. If no file uses the tokenizer's template, also the one to take its place."""
    styles = [_style_of(config, file) for file in files]
    prompted = [style for style, file in zip(styles, files, strict=True) if file.layout and not file.layout.is_text]
    if not prompted or not all(style.template for style in prompted):
        return styles, None
    main = prompted[0].template
    return [replace(style, template=None) if style.template == main else style for style in styles], main


def _style_of(config: Config, file: File) -> Style:
    settings = file.source.settings
    template = settings.own_template
    if template and template not in FORMATS and "{" not in template:
        fix = f"give the Jinja itself, or one of {', '.join(FORMATS)}"
        raise refuse("chat_template", f"data.own_template={template} is no template", fix)
    if not file.layout or file.layout.is_text or (template == "none" and _needs_template(file)):
        template = None
    train_on: str = config.data.train_on
    if train_on == "completions":
        train_on = "all" if file.layout and not file.layout.response else "last"
    return Style(train_on=train_on, template=template, tokenize=settings.tokenize, long_rows=settings.long_rows)


def _needs_template(file: File) -> bool:
    """Whether the rows are conversations, or have images."""
    layout = file.layout
    assert layout
    fields = (field for field in (layout.prompt, layout.response) if field and field.is_column)
    columns = (file.columns.get(field.names[0]) for field in fields)
    return bool(layout.is_conversation or layout.images) or any(each and each.mostly("turns") for each in columns)
