"""Writes config trees in Paddle's layout."""

import onnx


def node(name, op, *dependencies):
    """A dependency is a node's name, or its name and more text."""
    return own_node(name, f"General{op}Op", *dependencies)


def own_node(name, op, /, *dependencies, more="", **params):
    pairs = [(each, "") if isinstance(each, str) else each for each in dependencies]
    lines = [f'name: "{name}"', f'type: "{op}"', *filter(None, [more])]
    lines += [f'params {{ key: "{key}" value: "{value}" }}' for key, value in params.items()]
    lines += [f'dependencies {{ name: "{other}" mode: "RO" {text} }}' for other, text in pairs]
    return "  nodes {\n" + "".join(f"    {line}\n" for line in lines) + "  }\n"


def workflow(name, *nodes, kind="Sequence"):
    return f'workflows {{\n  name: "{name}"\n  workflow_type: "{kind}"\n{"".join(nodes)}}}\n'


def service(name, *workflows):
    return f'services {{ name: "{name}" workflows: {list(workflows)} }}\n'


def write(folder, models, engine="", general=None, workflows=None, services=None, trigger="timestamp_ne"):
    """Returns the --flagfile argument.

    `models` is one ONNX model, named m, or a dict of them. By default each has a workflow and a service of its name.
    `engine` is more text for every engine; `general` maps a model's name to its general_model text.
    """
    models = models if isinstance(models, dict) else {"m": models}
    conf, resource = folder / "conf", ""
    conf.mkdir(exist_ok=True)
    for name, model in models.items():
        (folder / name).mkdir(exist_ok=True)
        if model is not None:
            onnx.save(model, folder / name / "model.onnx")
        (folder / name / "marker").write_text("1")
        fields = f'name: "{name}"', 'type: "PADDLE_INFER"', f'model_dir: "{name}"', f'reloadable_meta: "{name}/marker"'
        body = "\n  ".join([*fields, f'reloadable_type: "{trigger}"', engine])
        (conf / f"{name}_toolkit.prototxt").write_text(f"engines {{\n  {body}\n}}\n")
        (conf / f"{name}_general.prototxt").write_text((general or {}).get(name, ""))
        resource += f'model_toolkit_path: "conf"\nmodel_toolkit_file: "{name}_toolkit.prototxt"\n'
        resource += f'general_model_path: "conf"\ngeneral_model_file: "{name}_general.prototxt"\n'

    def alone(name):
        return workflow(name, node("in", "Reader"), node(name, "Infer", "in"), node("out", "Response", name))

    services = services or (
        service("GeneralModelService", "w") if workflows else "".join(service(n, n) for n in models)
    )
    (conf / "resource.prototxt").write_text(resource)
    (conf / "workflow.prototxt").write_text(workflows or "".join(map(alone, models)))
    (conf / "infer_service.prototxt").write_text(services)
    (folder / "proj.conf").write_text("--inferservice_path=conf\n--workflow_path=conf\n--resource_path=conf\n")
    return f"--flagfile={folder / 'proj.conf'}"
