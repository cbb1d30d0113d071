"""Reading and signing HarnessXML. Start at `elements`, which declares all that a document may hold."""
