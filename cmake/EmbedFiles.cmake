# Run as a script: writes OUTPUT, which holds a {"name", R"(text)"} initialiser for each header in FOLDER.
file(GLOB files RELATIVE "${FOLDER}" "${FOLDER}/*.cuh" "${FOLDER}/*.hpp")
list(SORT files)
set(entries "")
foreach(name IN LISTS files)
  file(READ "${FOLDER}/${name}" text)
  string(APPEND entries "{\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "${entries}")
