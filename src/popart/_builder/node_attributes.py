"""The Builder's methods that read and write any attribute of a node."""

from typing import Any

from onnx import AttributeProto, defs, helper

from popart._builder.graph import Graph, Names
from popart._builder.methods import attribute_of
from popart._errors import popart_exception
from tremula.onnx.internal import domain_of, find_schema


class NodeAttributes:
    """A node is named by the set of all its outputs."""

    _graph: Graph

    def addNodeAttribute(
        self, attributeName: str, attributeValue: Any, nodeOutputNames: Names
    ) -> None:
        if self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise popart_exception(f"Node already has attribute {attributeName}.")
        node = self._graph.node(nodeOutputNames)
        attribute = attribute_of(attributeName, attributeValue)
        if attribute.type == AttributeProto.INTS and not attribute.ints:  # An empty list.
            schema = find_schema(domain_of(node), node.op_type, defs.onnx_opset_version())
            if schema and attributeName in schema.attributes:
                attribute.type = int(schema.attributes[attributeName].type)  # type: ignore[assignment]
        node.attribute.append(attribute)
        if not attributeName.startswith("__"):
            self._graph.edited(node)

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Names) -> None:
        names = self.getAllNodeAttributeNames(nodeOutputNames)
        if attributeName not in names:
            raise popart_exception(f"Cannot remove attribute {attributeName} as it does not exist.")
        node = self._graph.node(nodeOutputNames)
        del node.attribute[names.index(attributeName)]
        if not attributeName.startswith("__"):
            self._graph.edited(node)

    def getAllNodeAttributeNames(self, nodeOutputNames: Names) -> list[str]:
        return [attribute.name for attribute in self._graph.node(nodeOutputNames).attribute]

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Names) -> bool:
        return attributeName in self.getAllNodeAttributeNames(nodeOutputNames)

    def _read(self, name: str, outputs: Names, kind: int, description: str) -> Any:
        for attribute in self._graph.node(outputs).attribute:
            if attribute.name == name:
                if attribute.type != kind:
                    raise popart_exception(f"Attribute {name} is not {description}.")
                return helper.get_attribute_value(attribute)
        raise popart_exception(f"Node does not have an attribute {name}.")

    def getInt64NodeAttribute(self, attributeName: str, nodeOutputNames: Names) -> int:
        return self._read(attributeName, nodeOutputNames, AttributeProto.INT, "an integer")

    def getInt64VectorNodeAttribute(self, attributeName: str, nodeOutputNames: Names) -> list[int]:
        return self._read(attributeName, nodeOutputNames, AttributeProto.INTS, "an integer vector")

    def getFloatNodeAttribute(self, attributeName: str, nodeOutputNames: Names) -> float:
        return self._read(attributeName, nodeOutputNames, AttributeProto.FLOAT, "a float")

    def getFloatVectorNodeAttribute(
        self, attributeName: str, nodeOutputNames: Names
    ) -> list[float]:
        return self._read(attributeName, nodeOutputNames, AttributeProto.FLOATS, "a float vector")

    def getStringNodeAttribute(self, attributeName: str, nodeOutputNames: Names) -> str:
        text = self._read(attributeName, nodeOutputNames, AttributeProto.STRING, "a string")
        return text.decode()

    def getStringVectorNodeAttribute(self, attributeName: str, nodeOutputNames: Names) -> list[str]:
        kind = AttributeProto.STRINGS
        texts = self._read(attributeName, nodeOutputNames, kind, "a string vector")
        return [text.decode() for text in texts]
